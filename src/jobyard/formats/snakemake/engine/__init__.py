"""Every use of Snakemake, most of whose interface is unpublished. `load` checks its version.

`Snakefile` is built in layers, each on the one before: `parsing`, `graph`, `results`, `running`.
"""

from jobyard.formats.snakemake.engine.parsing import warm_up
from jobyard.formats.snakemake.engine.running import Snakefile

__all__ = ["Snakefile", "warm_up"]
