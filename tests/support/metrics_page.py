"""Reads a metrics page with prometheus-client's parser."""

from prometheus_client.parser import text_string_to_metric_families


class MetricsPage:
    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))
        lines = text.split("\n")
        typed = [line.split()[2:] for line in lines if line.startswith("# TYPE ")]
        self.types = dict(typed)
        assert len(self.types) == len(typed), "a family appears twice"
        # The parser adds `_total` to what it knows to be a counter, so the samples are read without their types.
        untyped = text_string_to_metric_families("\n".join(line for line in lines if not line.startswith("#")))
        self.samples = [sample for family in untyped for sample in family.samples]
        series = {(sample.name, frozenset(sample.labels.items())) for sample in self.samples}
        assert len(series) == len(self.samples), "a series appears twice"

    def find(self, name, **labels):
        return [sample for sample in self.samples if sample.name == name and labels.items() <= sample.labels.items()]

    def value(self, name, **labels):
        (sample,) = self.find(name, **labels)
        return sample.value

    def by(self, label, name, **labels):
        return {sample.labels[label]: sample.value for sample in self.find(name, **labels)}
