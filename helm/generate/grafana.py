"""Builds Grafana's dashboard JSON, with only the features that fnplane's dashboards use."""

import json
from dataclasses import dataclass
from typing import Any

_DATASOURCE = {"type": "prometheus", "uid": "${source}"}
_WIDTH, _HEIGHT, _COLUMNS = 8, 8, 3


@dataclass(frozen=True)
class Panel:
    """A time-series panel."""

    title: str
    unit: str
    queries: dict[str, str]
    """The panel's PromQL queries, keyed by the legend text that Grafana shows for each."""

    def json(self, position: int) -> dict[str, Any]:
        """Return the panel's JSON model, placed at the given position in a grid of three columns."""
        row, column = divmod(position, _COLUMNS)
        return {
            "id": position + 1,
            "type": "timeseries",
            "title": self.title,
            "datasource": _DATASOURCE,
            "gridPos": {"x": column * _WIDTH, "y": row * _HEIGHT, "w": _WIDTH, "h": _HEIGHT},
            "fieldConfig": {"defaults": {"unit": self.unit, "min": 0}, "overrides": []},
            "targets": [
                {"refId": chr(ord("A") + index), "expr": query, "legendFormat": legend}
                for index, (legend, query) in enumerate(self.queries.items())
            ],
        }


@dataclass(frozen=True)
class Dashboard:
    """A Grafana dashboard of time-series panels."""

    name: str
    """The dashboard's name.

    It starts with `control` if the dashboard shows the control plane's metrics, or `compute` if it shows the clusters'
    metrics.
    """
    title: str
    variables: dict[str, str]
    """The dashboard's drop-down filters.

    Each key is a Prometheus label to filter by. Its value is the series from which Grafana reads that label's possible
    values.
    """
    panels: list[Panel]

    def json(self) -> str:
        source = {"name": "source", "type": "datasource", "query": "prometheus"}
        variable_defaults = {
            "type": "query",
            "datasource": _DATASOURCE,
            "refresh": 2,
            "sort": 1,
            "multi": True,
            "includeAll": True,
        }
        variable_defaults |= {"allValue": ".*", "current": {"text": "All", "value": "$__all"}}
        variables = [
            {"name": label, "query": f"label_values({series}, {label})"} | variable_defaults
            for label, series in self.variables.items()
        ]
        dashboard = {
            "uid": f"fnplane-{self.name}",
            "title": f"fnplane / {self.title}",
            "tags": ["fnplane"],
            "schemaVersion": 39,
            "refresh": "30s",
            "time": {"from": "now-1h", "to": "now"},
            "graphTooltip": 1,
            "links": [{"type": "dashboards", "tags": ["fnplane"]}],
            "templating": {"list": [source, *variables]},
            "panels": [panel.json(position) for position, panel in enumerate(self.panels)],
        }
        return json.dumps(dashboard, indent=1) + "\n"
