import pytest


@pytest.fixture
def hub_folder(tmp_path, monkeypatch):
    """The folder of the repository `lab/ears`, in an empty Hugging Face cache with no connection."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    repo, commit = tmp_path / "hub/models--lab--ears", "a" * 40
    (repo / "refs").mkdir(parents=True)
    (repo / "refs/main").write_text(commit)
    (folder := repo / "snapshots" / commit).mkdir(parents=True)
    return folder
