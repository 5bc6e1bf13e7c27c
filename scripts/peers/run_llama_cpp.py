"""llama.cpp's own three steps, with an importance matrix: INPUTS.json OUTPUT."""

import json
import subprocess
import sys
from pathlib import Path

inputs, output = json.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2])
output.mkdir()
tools, threads = Path(inputs["llama_cpp"]), str(inputs["threads"])
converted, imatrix, text = output / "source.16", output / "imatrix", output / "calibration.txt"
text.write_text(inputs["text"], encoding="utf-8")
subprocess.run([sys.executable, inputs["converter"], inputs["view"], "--outfile", converted], check=True)
windows = ["-c", str(len(inputs["windows"][0])), "--chunks", str(len(inputs["windows"]))]
measure = [tools / "llama-imatrix", "-m", converted, "-f", text, "-o", imatrix, "-t", threads, *windows]
subprocess.run([*measure, "--process-output", "--parse-special", "--no-ppl"], check=True)
for kind in inputs["types"]:
    command = [tools / "llama-quantize", "--imatrix", imatrix, converted, output / f"{kind}.gguf", kind, threads]
    subprocess.run(command, check=True)
