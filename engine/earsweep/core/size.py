"""The size of a model's input."""

# One side for a square, or (height, width). A square is always one number, as the stored formats hold it.
Size = int | tuple[int, int]


def height_width(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def as_size(height: int, width: int) -> Size:
    """Return the one form of a size that may be compared and stored."""
    return height if height == width else (height, width)


def stored_size(value: int | list[int] | tuple[int, int]) -> Size:
    """Read a size back from JSON, which turns a tuple into a list."""
    return value if isinstance(value, int) else as_size(*value)


def format_size(size: Size) -> str:
    """Write a size as `--size` takes it."""
    return str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}"
