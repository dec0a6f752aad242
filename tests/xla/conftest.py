import os
from importlib.util import find_spec

# XLA's CPU runtime, and no question to a cloud's metadata server.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")
assert not find_spec("libtpu"), "these tests are for XLA's CPU runtime; run them without libtpu"
