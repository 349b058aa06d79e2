"""What the fused kernels can take. The reference takes any head."""

MAX_HEAD_DIM = 512
WIDEST_IN_PREFILL = 256  # the plain kernel's head, and any kernel's V in one pass
WIDEST_LATENT = 576  # of the entries that Hopper's kernel for MLA takes
MAX_BEYOND_V = 256  # of K's channels, which decode multiplies apart

# Why a Gluon kernel could not be built in this process, once that has been tried.
specialised_faults: list[str] = []


def takes_heads(k_width: int, v_width: int) -> bool:
    is_even = k_width % 2 == v_width % 2 == 0
    return is_even and v_width <= MAX_HEAD_DIM and 0 <= k_width - v_width <= MAX_BEYOND_V
