"""The one oracle of the tests: plain autograd, one entry at a time. It never imports backjac.

`derivatives` differentiates any tensors, and `cases` says from that what each quantity is for a case of the zoo.
`kronecker` has the definition of the Kronecker factors. All leave ``.grad`` alone.
"""

from test.reference.cases import *  # noqa: F403
from test.reference.derivatives import *  # noqa: F403
from test.reference.kronecker import kronecker_factors  # noqa: F401
