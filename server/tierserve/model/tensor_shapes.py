"""The tensors of the export format: their names and shapes, and how much of them a tier uses."""

from itertools import pairwise

from tierserve.model.spec import Family, Spec, Tier

Shape = tuple[int, ...]
# For each tensor of the export format, the stored tensors that are concatenated to make it. If several name the same
# stored tensor, they take consecutive rows of it.
Sources = dict[str, dict[str, Shape]]


def tensor_shapes(spec: Spec) -> dict[str, Shape]:
    """Every tensor that a checkpoint of this spec holds."""
    top = spec.supported[-1]
    width = spec.width(top)
    shapes: dict[str, Shape] = {"embed.weight": (spec.vocab_size, width)}
    layer = _layer_shapes(spec)
    for index in range(spec.n_layers):
        shapes |= {f"blocks.{index}.{name}": shape for name, shape in layer.items()}
    shapes["final_norm.weight"] = (width,)
    if not spec.tie_embeddings:
        shapes["readout.weight"] = (spec.vocab_size, width)

    narrower = [size for size in spec.trained if size != top]
    may_separate = spec.type == "shell" and len(spec.trained) > 1
    if may_separate and spec.separate_terminal_norms:
        shapes |= {f"final_norms.{size}.weight": (spec.width(size),) for size in narrower}
    if may_separate and spec.readout == "separate":
        shapes |= {f"readouts.{size}.weight": (spec.vocab_size, spec.width(size)) for size in narrower}
    elif narrower and spec.readout_scaling == "init_lr" and spec.family is not Family.MATFORMER:
        shapes["readout_delta"] = (spec.vocab_size, width)

    if spec.alpha == "learnable":
        shapes["alpha"] = (1 if spec.family is Family.MATFORMER else len(spec.supported),)
    if spec.type == "shell" and spec.width_router:
        hidden, tiers = spec.width_router_hidden, len(spec.supported)
        shapes |= {"width_router.fc1_weight": (hidden, width), "width_router.fc1_bias": (hidden,)}
        shapes |= {"width_router.fc2_weight": (tiers, hidden), "width_router.fc2_bias": (tiers,)}
    return shapes


def tier_parameters(spec: Spec, tier: Tier) -> int:
    """Counted as in the paper: init and delta once, and neither alpha nor the blocks of zeros."""
    if spec.type == "shell":
        matrices = [
            shape for size in spec.supported if size <= tier.size for shape in _block_row_shapes(spec, size).values()
        ]
    else:
        matrices = list(matrix_shapes(spec, tier.size).values())
    layer = sum(_vector_lengths(spec, tier.size).values()) + sum(rows * columns for rows, columns in matrices)
    tables = 1 if spec.tie_embeddings else 2
    return tables * spec.vocab_size * tier.width + tier.width + spec.n_layers * layer


def matrix_shapes(spec: Spec, size: int) -> dict[str, tuple[int, int]]:
    """The [outputs, inputs] of each matrix of a layer, as the tier of this size sees it."""
    width, ffn_width = spec.width(size), size * spec.ffn_hidden
    queries = (spec.n_heads or width // spec.head_dim) * spec.head_dim
    keys = spec.n_kv_heads * spec.head_dim if spec.n_kv_heads else queries
    return {
        "attn.qkv": (queries + 2 * keys, width),
        **({"attn.gate": (queries, width)} if spec.gated_attention else {}),
        "attn.out": (width, queries),
        "mlp.w1": (ffn_width, width),
        "mlp.w3": (ffn_width, width),
        "mlp.w2": (width, ffn_width),
    }


def _layer_shapes(spec: Spec) -> dict[str, Shape]:
    top = spec.supported[-1]
    if spec.type == "shell":
        parts = {f"weight_{k}": _block_row_shapes(spec, size) for k, size in enumerate(spec.supported)}
    else:
        suffixes = ("weight_init", "weight_delta") if spec.type == "dense" else ("weight",)
        parts = dict.fromkeys(suffixes, matrix_shapes(spec, top))
    shapes: dict[str, Shape] = {name: (length,) for name, length in _vector_lengths(spec, top).items()}
    return shapes | {f"{name}.{suffix}": shape for suffix, part in parts.items() for name, shape in part.items()}


def _block_row_shapes(spec: Spec, size: int) -> dict[str, tuple[int, int]]:
    """The block row that a shell tier adds to each matrix of the tier below it."""
    below = next(low for low, high in pairwise((0, *spec.supported)) if high == size)
    lower = matrix_shapes(spec, below)
    return {name: (rows - lower[name][0], columns) for name, (rows, columns) in matrix_shapes(spec, size).items()}


def _vector_lengths(spec: Spec, size: int) -> dict[str, int]:
    """The length of each gain and bias of a layer."""
    width = spec.width(size)
    gains = dict.fromkeys(("attn_norm", "ffn_norm"), width)
    if spec.type != "llama" or spec.head_norms:
        gains |= dict.fromkeys(("attn.q_norm", "attn.k_norm"), spec.head_dim if spec.head_norms else width)
    if spec.branch_norms:
        gains |= dict.fromkeys(("attn_branch_norm", "ffn_branch_norm"), width)
    biases = {f"{name}.bias": matrix_shapes(spec, size)[name][0] for name in spec.biases}
    return {f"{name}.weight": length for name, length in gains.items()} | biases
