from ._accuracy import accuracy as accuracy
from ._ami import ami as ami
from ._ari import ari as ari
from ._batch_mixing import batch_mixing as batch_mixing
from ._dunn import dunn as dunn
from ._jaccard import jaccard as jaccard
from ._nmi import nmi as nmi
from ._silhouette import silhouette as silhouette
