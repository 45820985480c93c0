"""The forward pass, written once. A back end runs its operations at once, or records them to replay."""

from typing import Protocol, TypeVar

from tierserve.model.blocks import Attention, Matrix, Network, Norm, Read
from tierserve.model.spec import Activation

Rows = TypeVar("Rows")  # a back end's handle on one activation per row


class Operations(Protocol[Rows]):
    def embed(self, table: Read, scale: float) -> Rows: ...

    def norm(self, x: Rows, norm: Norm) -> Rows: ...

    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    def attend(self, records: Rows, attention: Attention) -> Rows:
        """`records` are the queries, keys and values, laid out as `Attention` describes."""

    def glu(self, x: Rows, matrix: Matrix, activation: Activation) -> Rows:
        """With y = matrix @ x, gives activation(y[0::2]) * y[1::2]."""

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix, norm: Norm | None) -> Rows:
        """Gives residual + norm(matrix @ x), and may overwrite `residual`."""

    def readout(self, x: Rows, norm: Norm, matrix: Matrix) -> Rows:
        """Gathers the batch's outputs, and gives each its tier's float32 logits."""


def forward(network: Network, ops: Operations[Rows]) -> Rows:
    x = ops.embed(network.embedding, network.embedding_scale)
    for layer in network.layers:
        records = ops.linear(ops.norm(x, layer.attn_norm), layer.qkv)
        x = ops.add_linear(x, ops.attend(records, layer.attention), layer.out, layer.attn_branch_norm)
        hidden = ops.glu(ops.norm(x, layer.ffn_norm), layer.up, layer.activation)
        x = ops.add_linear(x, hidden, layer.down, layer.ffn_branch_norm)
    return ops.readout(x, network.final_norm, network.readout)
