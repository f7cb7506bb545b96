from eaacd_vllm.observers.base import Observer, Reader


class Gauge(Observer):
    """For each token: the top plain logit, and the length of the stream after one layer."""

    def residual_layers(self):
        return (1,)

    def watch(self, rows):
        return rows.plain.amax(-1, keepdim=True), rows.residual(1).norm(dim=-1, keepdim=True)

    def reader(self, asked):
        return Readings()


class Readings(Reader):
    def __init__(self):
        self.readings = []

    def add(self, tokens, numbers):
        self.readings = self.readings + numbers.tolist()

    def fields(self):
        return {"gauge": self.readings}
