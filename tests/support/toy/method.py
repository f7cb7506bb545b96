from eaacd_vllm.methods.base import Contrast, Method, uncertainty


class Toy(Method):
    """z + weight·(W·h_1 − z_weak), with h_1 the residual stream after one layer."""

    def __call__(self, rows, settings, variant):
        z = rows.head.project(rows.hidden)
        change = rows.head.project(rows.residual(1)) - rows.weak_logits()
        return Contrast(z + settings[0, :, None] * change, z, uncertainty(z))

    def settings(self, options):
        return (options.toy_weight,)

    def residual_layers(self):
        return (1,)

    def is_static(self, variant):
        return True
