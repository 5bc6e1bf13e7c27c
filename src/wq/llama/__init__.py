"""llama.cpp: its pinned source, its programs and its converter."""
