"""The forward pass, written once. A back end runs its operations at once, or records them to replay."""

from typing import Protocol, TypeVar

from tierserve.model.blocks import Attention, Matrix, Network, Norm, Read

Rows = TypeVar("Rows")  # a back end's handle on one activation per row


class Operations(Protocol[Rows]):
    def embed(self, table: Read) -> Rows: ...

    def norm(self, x: Rows, norm: Norm) -> Rows: ...

    def linear(self, x: Rows, matrix: Matrix) -> Rows: ...

    def attend(self, records: Rows, attention: Attention) -> Rows: ...

    def swiglu(self, x: Rows, matrix: Matrix) -> Rows:
        """With y = matrix @ x, gives silu(y[0::2]) * y[1::2]."""

    def add_linear(self, residual: Rows, x: Rows, matrix: Matrix) -> Rows:
        """Gives residual + matrix @ x, and may overwrite `residual`."""

    def readout(self, x: Rows, norm: Norm, matrix: Matrix) -> Rows:
        """Gathers the batch's outputs, and gives each its tier's float32 logits."""


def forward(network: Network, ops: Operations[Rows]) -> Rows:
    x = ops.embed(network.embedding)
    for layer in network.layers:
        records = ops.linear(ops.norm(x, layer.attn_norm), layer.qkv)
        x = ops.add_linear(x, ops.attend(records, layer.attention), layer.out)
        hidden = ops.swiglu(ops.norm(x, layer.ffn_norm), layer.up)
        x = ops.add_linear(x, hidden, layer.down)
    return ops.readout(x, network.final_norm, network.readout)
