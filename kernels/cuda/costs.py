"""The cost model's picture of a GPU, in nanoseconds: rough shares of an H100's published rates.

None of it is measured. It only ranks strategies, and being fixed, ranks them the same every time.
"""

from gpusmo.kernels.protocol import DeviceCosts

# The host's time to stage one block of values: its uploads and launches.
STAGING = 80e3
# One byte to or from device memory.
BYTE = 1 / 2500
# One float32 instruction of the tiled kernel.
INSTRUCTION = 1 / 15e3
# The instructions of a kernel formula.
FORMULA = 12
# One multiply-add of a cuBLAS product in float16.
HALF_PRODUCT = 1 / 200e3
# The same in float64.
DOUBLE_PRODUCT = 1 / 20e3
# One stored entry of a sparse row, against a dense panel.
PANEL_ENTRY = 1 / 1000
# The same in a merge of two rows.
MERGED_ENTRY = 1 / 300
# Thread blocks that it takes to fill the card. Fewer take no less time.
FULL_CARD = 528
# The longest launch. A card that is a hundred times slower stays within a display's 2 s watchdog.
LONGEST_LAUNCH = 10e6

DEVICE = DeviceCosts(
    read=BYTE,
    keep=1e-3,
    step=1100.0,
    restart=8e6,
    first_set=1024,
    largest_sets={4: 1536, 8: 1024},
    side_by_side=1 << 21,
    least_length=0.15,
)
