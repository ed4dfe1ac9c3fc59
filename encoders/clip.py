"""CLIP's text model (Radford et al. 2021): learned positions, pre-norm blocks, causal attention."""

import torch

from .layers import Model, attention


class Clip(Model):
    final_norm = "text_model.final_layer_norm"

    def embed(self) -> torch.Tensor:
        positions = self.weights.rows("text_model.embeddings.position_embedding.weight", self.batch.positions)
        return super().embed() + positions

    @property
    def pooled_rows(self) -> list[int]:
        return [span.start + job.pool for job, span in zip(self.batch.jobs, self.batch.spans, strict=True)]

    def block(self, n: int, x: torch.Tensor, pooled_only: bool = False) -> torch.Tensor:
        """With `pooled_only`, all rows give keys and values, and only each sequence's pooled row goes on."""
        stem, batch = f"text_model.encoder.layers.{n}", self.batch
        normed = self.norm(x, f"{stem}.layer_norm1")
        k, v = (self.heads(self.linear(normed, f"{stem}.self_attn.{name}_proj")) for name in "kv")
        if pooled_only:
            x, normed = x[self.pooled_rows], normed[self.pooled_rows]
        q = self.heads(self.linear(normed, f"{stem}.self_attn.q_proj"))
        mixed = []
        for index, (job, span, mask) in enumerate(zip(batch.jobs, batch.spans, batch.masks, strict=True)):
            queries, first = (slice(index, index + 1), job.pool) if pooled_only else (span, 0)
            mixed.append(attention(q[:, queries], k[:, span], v[:, span], mask, first))
        x = x + self.linear(torch.cat(mixed), f"{stem}.self_attn.out_proj")
        inner = self.activation(self.linear(self.norm(x, f"{stem}.layer_norm2"), f"{stem}.mlp.fc1"))
        return x + self.linear(inner, f"{stem}.mlp.fc2")

    def pool(self, rows: torch.Tensor) -> torch.Tensor:
        pooled = self.norm(rows, self.final_norm)
        return self.linear(pooled, "text_projection") if self.tap.pooled == "projected" else pooled
