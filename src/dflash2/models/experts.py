"""A mixture of experts, in the place of a layer's MLP."""

from torch import Tensor

from dflash2.backends.base import Ops
from dflash2.models.modules import Linear, Module
from dflash2.models.spec import ExpertsSpec


class StackedMlps(Module):
    """The weights of `count` SwiGLU MLPs. Each matrix holds the outputs of one MLP after another."""

    def __init__(self, ops: Ops, count: int, hidden_size: int, intermediate_size: int) -> None:
        super().__init__(ops)
        self.gate_proj = Linear(ops, hidden_size, count * intermediate_size)
        self.up_proj = Linear(ops, hidden_size, count * intermediate_size)
        self.down_proj = Linear(ops, intermediate_size, count * hidden_size)


class SparseMoe(Module):
    """Each token runs the `top_k` experts that the router picks, and the shared expert if there is one."""

    def __init__(self, ops: Ops, hidden_size: int, spec: ExpertsSpec) -> None:
        super().__init__(ops)
        self.top_k = spec.active
        self.normalise = spec.routing == "softmax of the top k"
        # Rounding the router or its input would change which experts run.
        self.gate = Linear(ops, hidden_size, spec.count, exact=True)
        self.experts = StackedMlps(ops, spec.count, hidden_size, spec.expert.size)
        self.shared_expert_gate = Linear(ops, hidden_size, 1, exact=True) if spec.shared else None
        self.shared_expert = StackedMlps(ops, 1, hidden_size, spec.shared.size) if spec.shared else None

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        if self.shared_expert and self.shared_expert_gate:
            logits, shared_gate = self.ops.linear(x, self.gate, self.shared_expert_gate)
            inner = self.ops.swiglu(x, self.shared_expert.gate_proj, self.shared_expert.up_proj)
            # The gate is one number for each token, so it can come before the matmul that adds the residual.
            residual = self.shared_expert.down_proj(self.ops.gate(inner, shared_gate), residual)
        else:
            logits = self.gate(x)
        return self.ops.experts(x, logits, self.experts, self.top_k, normalise=self.normalise, residual=residual)
