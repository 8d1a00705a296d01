from ._gram import gram, matvec
from .kernels import *
