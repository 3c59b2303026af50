from . import datasets as datasets
from . import metrics as metrics
from . import pl as pl
from . import pp as pp
from . import tl as tl
from ._io.backed import read_backed as read_backed
from ._scmcs.model import SCMCS as SCMCS
from ._scmnmf.model import SCMNMF as SCMNMF

__version__: str
