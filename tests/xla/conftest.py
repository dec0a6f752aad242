import os
from importlib.util import find_spec

# XLA's CPU runtime, and no question to a cloud's metadata server.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")
# The tests' graphs are tiny, so optimizing their machine code takes longer than running them.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
assert not find_spec("libtpu"), "these tests are for XLA's CPU runtime; run them without libtpu"
