"""The emulator computes what CUDA would, and catches what it claims to."""

import resource

import numpy as np
import pytest

from tests.support import emulator
from tests.support.emulator import LaunchError

pytestmark = pytest.mark.standin

SUM = """
template <class T> __global__ void total(const T* x, long long n, T* sums, int* blocks) {
    extern __shared__ T warps[];
    long long i = 1ll * blockIdx.x * blockDim.x + threadIdx.x;
    T sum = i < n ? x[i] : 0;
    for (int by = 16; by; by /= 2) sum += __shfl_down_sync(~0u, sum, by);
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = sum;
    __syncthreads();
    if (threadIdx.x) return;
    for (int k = 1; k < blockDim.x / 32; k++) sum += warps[k];
    sums[blockIdx.x] = sum;
    atomicAdd(blocks, 1);
}
"""
X = np.arange(300.0)


def total(source=SUM, grid=(3,), block=(128,), n=300, x=X, shared_mem=32):
    sums, blocks = np.zeros(3), np.zeros(1, np.int32)
    emulator.load(source, "total<double>")(grid, block, (x, n, sums, blocks), shared_mem)
    return [*sums, *blocks]


@pytest.mark.parametrize("sanitizer", [None, "thread", "address"])
def test_a_block_reduction(sanitizer):
    with emulator.sanitized(sanitizer):
        assert total() == [*np.add.reduceat(X, [0, 128, 256]), 3]


def test_warp_functions():
    source = """__global__ void lanes(int* out) {
        int t = threadIdx.x + 8 * threadIdx.y, *row = out + 7 * t;
        row[0] = __shfl_sync(~0u, t, 3, 8);
        row[1] = __shfl_up_sync(~0u, t, 2, 16);
        row[2] = __shfl_down_sync(~0u, t, 2, 16);
        row[3] = __shfl_xor_sync(~0u, t, 5);
        row[4] = __ballot_sync(~0u, t % 32 < 3);
        row[5] = __syncthreads_count(t % 2);
        row[6] = t % 2 ? __shfl_xor_sync(0xAAAAAAAA, t, 2) : 0;
    }"""
    out, t = np.empty((64, 7), np.int32), np.arange(64)
    emulator.load(source, "lanes")((1,), (8, 8), (out,))
    up, down = np.where(t % 16 < 2, t, t - 2), np.where(t % 16 > 13, t, t + 2)
    wanted = np.broadcast_arrays(t // 8 * 8 + 3, up, down, t ^ 5, 7, 32, t % 2 * (t ^ 2))
    np.testing.assert_array_equal(out.T, wanted)


BARRIER = "__syncthreads();"
FAULTS = {
    "no blocks": (None, {"grid": (0,)}, "can't launch"),
    "tall grid": (None, {"grid": (1, 65536)}, "can't launch"),
    "large block": (None, {"block": (64, 32)}, "can't launch"),
    "much shared memory": (None, {"shared_mem": 49153}, "can't launch"),
    "narrow integer": (None, {"n": np.int32(300)}, "8 bytes, and got an integer of 4"),
    "float for integer": (None, {"n": 300.0}, "got a float"),
    "scalar for pointer": (None, {"x": 0}, "is a pointer"),
    "misaligned": (None, {"x": np.zeros(2404, np.uint8)[4:]}, "misaligned"),
    "one more parameter": (None, {"source": SUM.replace("blocks)", "blocks, int)")}, "takes 5"),
    "overflow": (
        None,
        {"source": SUM.replace("blocks, 1)", "blocks, int(n) * 9999999)")},
        "overflow",
    ),
    "divergence": (None, {"source": SUM.replace(BARRIER, f"if (i % 2) {BARRIER}")}, "different"),
    "no barrier": ("thread", {"source": SUM.replace(BARRIER, "")}, "data race"),
    "warp barrier": ("thread", {"source": SUM.replace(BARRIER, "__syncwarp();")}, "data race"),
    "one too many": ("address", {"n": 301}, "heap-buffer-overflow"),
    "little shared memory": ("address", {"shared_mem": 24}, "heap-buffer-overflow"),
}


@pytest.mark.parametrize("case", FAULTS)
def test_faults_are_caught(case):
    sanitizer, changes, message = FAULTS[case]
    with emulator.sanitized(sanitizer), pytest.raises(LaunchError, match=message):
        total(**changes)
    assert total()[-1] == 3


def test_the_sanitizer_starts_where_libraries_land_far_down():
    """Room for a huge stack moves them as more randomisation does: mostly out of its range."""
    soft, hard = resource.getrlimit(resource.RLIMIT_STACK)
    resource.setrlimit(resource.RLIMIT_STACK, (1400 << 30 if hard < 0 else hard, hard))
    try:
        with emulator.sanitized("thread"):
            assert total()[-1] == 3
    finally:
        resource.setrlimit(resource.RLIMIT_STACK, (soft, hard))
