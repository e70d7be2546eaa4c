"""Compile every figure and table of some reports as an IEEEtran paper, and list what does not fit.

It needs pdflatex with IEEEtran and booktabs. It exits with 1 if anything does not fit.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

HEAD = r"""\documentclass[conference]{IEEEtran}
\usepackage{booktabs,graphicx}
\title{Every figure and table}
\author{earsweep}
\begin{document}
\maketitle
"""


def compile_paper(folder: Path, reports: list[Path]) -> dict[str, object]:
    folder.mkdir(parents=True, exist_ok=True)
    files = [
        file
        for report in reports
        for kind in ("figures/*.pdf", "tables/*.tex")
        for file in sorted(report.glob(kind))
    ]
    parts = []
    for number, file in enumerate(files):
        name = Path(shutil.copy(file, folder / f"part{number}{file.suffix}")).name
        caption = rf"\caption{{{re.sub('[^a-zA-Z0-9]', ' ', file.stem)}}}"
        if file.suffix == ".pdf":  # at its own size, so that its type keeps its size too
            parts.append(
                rf"\begin{{figure}}[!htp]\centering\includegraphics{{{name}}}{caption}\end{{figure}}"
            )
        elif file.read_text().count("\n") < 60:
            parts.append(rf"\begin{{table}}[!htp]{caption}\input{{{name}}}\end{{table}}")
        else:  # too long for a float
            parts.append(rf"\clearpage\input{{{name}}}")
        parts += [r"\clearpage"] * (number % 12 == 11)
    (folder / "paper.tex").write_text(HEAD + "\n\n".join(parts) + "\n\\end{document}\n")
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    log = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace").stdout
    suffixes = [file.suffix for file in files]
    faults = re.findall(r"(?m)^(?:Overfull|!|LaTeX Warning: Float too large).*", log)
    return {"figures": suffixes.count(".pdf"), "tables": suffixes.count(".tex"), "faults": faults}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the paper is written")
    parser.add_argument("reports", type=Path, nargs="+", help="folders that hold a report")
    found = compile_paper(**vars(parser.parse_args()))
    print(json.dumps(found, indent=1))
    sys.exit(bool(found["faults"]))


if __name__ == "__main__":
    main()
