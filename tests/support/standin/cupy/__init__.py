"""With this folder's parent on PYTHONPATH, ``import cupy`` gives the installed CuPy on a pretend GPU."""

import cupy_standin

cupy_standin.install()
