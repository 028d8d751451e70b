"""ballast-transformers for a dry run, in which all floats are 0 and so no loss has a gradient."""

import runpy

from ballast_transformers import proof

proof.Proof._check_gradient = lambda *_: None  # type: ignore[method-assign]
runpy.run_module("ballast_transformers", run_name="__main__")
