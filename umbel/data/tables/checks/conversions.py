"""The usual pairs of units in clinical tables, from which a remedy takes its exact factor."""

import re
from typing import NamedTuple

from umbel.data.tables.dialect import column_key

_TOLERANCE = 1.25  # the factor by which a converted mean may differ from the other sites'


class Conversion(NamedTuple):
    """A number in the unit `source`, times `scale` and plus `offset`, is in the unit `target`."""

    source: str
    target: str
    scale: float
    offset: float = 0.0

    def inverse(self) -> "Conversion":
        return Conversion(self.target, self.source, 1 / self.scale, -self.offset / self.scale)


_BY_NAME = {
    "creat|crea|creatinine?|kreatinin|scr": [Conversion("mg/dL", "µmol/L", 88.4)],
    "glu|gluc|glucose|glukose": [Conversion("mmol/L", "mg/dL", 18.016)],
    "chol|cholesterol|ldl|hdl": [Conversion("mmol/L", "mg/dL", 38.67)],
    "tg|triglycerides?": [Conversion("mmol/L", "mg/dL", 88.57)],
    "bili|bilirubin": [Conversion("mg/dL", "µmol/L", 17.1)],
    "hb|hgb|ha?emoglobin": [Conversion("g/dL", "g/L", 10), Conversion("mmol/L", "g/dL", 1.611)],
    "alb|albumin": [Conversion("g/dL", "g/L", 10)],
    "crp": [Conversion("mg/dL", "mg/L", 10)],
    "hba1c": [Conversion("%", "mmol/mol", 10.929, -23.497)],
    "temp|temperature?": [Conversion("°C", "°F", 1.8, 32)],
    "weight|gewicht": [Conversion("kg", "lb", 2.20462), Conversion("kg", "g", 1000)],
    "height": [Conversion("in", "cm", 2.54), Conversion("m", "cm", 100)],
}


def usual_conversion(name: str, mean: float, others_mean: float) -> Conversion | None:
    """Return a usual conversion for a column of this name that takes a site's `mean` to the other sites', if any."""
    words = column_key(name).split("_")
    for pattern, conversions in _BY_NAME.items():
        if not any(re.fullmatch(pattern, word) for word in words):
            continue
        for each in (*conversions, *(each.inverse() for each in conversions)):
            if others_mean / _TOLERANCE < mean * each.scale + each.offset < others_mean * _TOLERANCE:
                return each
    return None
