"""The gguf package's listing of a file: INPUTS.json OUTPUT."""

import json
import sys
from pathlib import Path

from gguf.scripts.gguf_dump import main

sys.argv[1:] = [json.loads(Path(sys.argv[1]).read_text())["artifact"]]
main()
