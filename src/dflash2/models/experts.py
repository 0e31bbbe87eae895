"""A layer's feed-forward: an MLP, or a mixture of experts."""

import torch
from torch import Tensor

from dflash2.backends.base import Ops, Routing
from dflash2.models.modules import Linear, Module, norm_for, unloaded
from dflash2.models.spec import ExpertsSpec, MlpSpec, NormSpec


class Mlp(Module):
    """With a `count`, it holds the weights of so many experts: each matrix has the outputs of one after another."""

    def __init__(self, ops: Ops, hidden_size: int, spec: MlpSpec, count: int = 1) -> None:
        super().__init__(ops)
        self.activation = spec.activation
        self.gate_proj = Linear(ops, hidden_size, count * spec.size, bias=spec.bias) if spec.gated else None
        self.up_proj = Linear(ops, hidden_size, count * spec.size, bias=spec.bias)
        self.down_proj = Linear(ops, spec.size, count * hidden_size, bias=spec.bias)

    def forward(self, x: Tensor, residual: Tensor | None) -> Tensor:
        return self.down_proj(self.inner(x), residual)

    def inner(self, x: Tensor) -> Tensor:
        if self.gate_proj:
            return self.ops.swiglu(x, self.gate_proj, self.up_proj, self.activation)
        ups = self.up_proj(x)
        return self.ops.gate(ups, ups, self.activation)


class SparseMoe(Module):
    """Each token runs the experts that the router picks, and the shared expert if there is one."""

    def __init__(self, ops: Ops, hidden_size: int, spec: ExpertsSpec) -> None:
        super().__init__(ops)
        self._spec = spec
        # Rounding the router or its input would change which experts run.
        self.gate = Linear(ops, hidden_size, spec.count, bias=spec.expert.bias, exact=True)
        self.choice_bias = unloaded(spec.count) if spec.sigmoid else None
        self.scales: Tensor | None = None
        if spec.scale == "stored":
            self.scales = unloaded(spec.count)
        elif spec.scale != 1:
            self.scales = torch.full([spec.count], float(spec.scale), device=ops.device)
        self.experts = Mlp(ops, spec.latent_size or hidden_size, spec.expert, spec.count)
        self.to_latent = Linear(ops, hidden_size, spec.latent_size) if spec.latent_size else None
        self.from_latent = Linear(ops, spec.latent_size, hidden_size) if spec.latent_size else None
        self.shared_expert_gate = Linear(ops, hidden_size, 1, exact=True) if spec.shared_gate else None
        self.shared_expert = Mlp(ops, hidden_size, spec.shared) if spec.shared else None

    def convert(self, name: str, stored: Tensor) -> Tensor:
        return stored.float().to(self.ops.device)

    def forward(self, x: Tensor, residual: Tensor | None, router_input: Tensor | None = None) -> Tensor:
        spec = self._spec
        routers = filter(None, (self.gate, self.shared_expert_gate))
        logits, *shared_gate = self.ops.linear(x if router_input is None else router_input, *routers)
        if spec.logit_cap:
            logits = self.ops.soft_cap(logits, 1, spec.logit_cap)
        if self.shared_expert:
            inner = self.shared_expert.inner(x)
            if shared_gate:  # it is one number for each token, so it can come before the matmul that adds the residual
                inner = self.ops.gate(inner, shared_gate[0], "sigmoid")
            residual = self.shared_expert.down_proj(inner, residual)
        routing = Routing(spec.active, spec.normalise, spec.sigmoid, self.choice_bias, self.scales)
        if self.to_latent and self.from_latent:
            return self.from_latent(self.ops.experts(self.to_latent(x), logits, self.experts, routing), residual)
        return self.ops.experts(x, logits, self.experts, routing, residual)


class SideExperts(SparseMoe):
    """Gemma 4's experts, which run beside a layer's MLP. The router, the experts and both outputs have norms."""

    def __init__(self, ops: Ops, hidden_size: int, spec: ExpertsSpec, norm: NormSpec) -> None:
        super().__init__(ops, hidden_size, spec)
        self._router_scale = hidden_size**-0.5
        self.router_norm, self.input_norm, self.output_norm, self.mlp_norm = (
            norm_for(ops, norm, hidden_size) for _ in range(4)
        )

    def added_to(self, mlp_output: Tensor, x: Tensor) -> Tensor:
        router_input = self.ops.soft_cap(self.router_norm(x), self._router_scale, 0)
        return self.output_norm(self(self.input_norm(x), None, router_input), self.mlp_norm(mlp_output))
