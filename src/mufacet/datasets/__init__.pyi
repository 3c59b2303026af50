from ._pbmc_10x10k_4000g import pbmc_10x10k_4000g as pbmc_10x10k_4000g
from ._pbmc_stim_adt import pbmc_stim_adt as pbmc_stim_adt
from ._simulate import simulate as simulate
from ._snare_adbrain import snare_adbrain as snare_adbrain
