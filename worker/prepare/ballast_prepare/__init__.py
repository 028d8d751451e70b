"""Users' files and tokenizers in, flat token files out. docs/data.md is the reference."""
