"""Defines the panels and the PromQL queries of the Grafana dashboards."""

from helm.generate.grafana import Dashboard, Panel

CLUSTER = 'cluster=~"$cluster"'
FUNCTION = f'{CLUSTER}, function_id=~"$function_id"'
SERVICE = f'{CLUSTER}, job="fnplane-control", service=~"$service"'
REQUEST = f'{SERVICE}, operation!~"health|ready|metrics"'


def rate(counter: str, selector: str, labels: str) -> str:
    """Return a query for a counter's rate, summed by `labels`."""
    return f"sum by ({labels}) (rate({counter}{{{selector}}}[$__rate_interval]))"


def total(gauge: str, selector: str, labels: str) -> str:
    """Return a query for a gauge, summed by `labels`."""
    return f"sum by ({labels}) ({gauge}{{{selector}}})"


def deduplicated(gauge: str, labels: str, aggregation: str = "sum") -> str:
    """Return a PromQL query that aggregates a gauge by `labels`, counting each function version only once.

    Every replica of a service reports the same value for a version, so a plain sum would count that value once for each
    replica. The query therefore first takes each version's maximum over the replicas.
    """
    return f"{aggregation} by ({labels}) (max by ({labels}, function_version_id) ({gauge}{{{FUNCTION}}}))"


def percentiles(histogram: str, selector: str, labels: str) -> dict[str, str]:
    """Return the PromQL queries for a histogram's 50th and 95th percentiles, keyed by their legend text."""
    buckets = rate(f"{histogram}_bucket", selector, f"le, {labels}")
    return {
        f"p{percentile} {legend(labels)}": f"histogram_quantile(0.{percentile}, {buckets})" for percentile in (50, 95)
    }


def legend(labels: str) -> str:
    """Return the Grafana legend template for a comma-separated list of labels."""
    return " ".join("{{" + label + "}}" for label in labels.split(", "))


def rate_panel(title: str, unit: str, counter: str, selector: str, labels: str) -> Panel:
    return Panel(title, unit, {legend(labels): rate(counter, selector, labels)})


def gauge_panel(title: str, unit: str, gauge: str, selector: str, labels: str) -> Panel:
    return Panel(title, unit, {legend(labels): total(gauge, selector, labels)})


_FUNCTIONS = [
    rate_panel("Calls", "reqps", "function_request", FUNCTION, "function_id"),
    rate_panel("Failed calls", "reqps", "app_invocation_error", FUNCTION, "function_id, http_status_code"),
    Panel("Response time", "s", percentiles("function_request_latency", FUNCTION, "function_id")),
    gauge_panel("Queued calls", "short", "nvcf_function_queue_depth", FUNCTION, "function_id"),
    gauge_panel("Running calls", "short", "fnplane_function_running_calls", FUNCTION, "function_id"),
    rate_panel("Calls by account", "reqps", "function_request", FUNCTION, "nca_id"),
    Panel(
        "Instances",
        "short",
        {
            "ready {{function_id}}": deduplicated("nvcf_function_instances_current", "function_id"),
            "wanted {{function_id}}": deduplicated("nvcf_autoscaler_scaling_desired_instances", "function_id"),
        },
    ),
    Panel(
        "Slots in use",
        "percent",
        {"{{function_id}}": deduplicated("nvcf_autoscaler_scaling_utilization", "function_id", "max")},
    ),
    Panel("Deployments", "short", {"{{status}}": deduplicated("nvcf_function_status", "status")}),
    rate_panel("LLM requests", "reqps", "llm_api_gateway_http_requests_total", FUNCTION, "function_id, status"),
    rate_panel("LLM tokens a second", "short", "llm_api_gateway_llm_tokens_total", FUNCTION, "function_id, token_type"),
    Panel(
        "Time to the first token",
        "s",
        percentiles("llm_api_gateway_stream_first_token_seconds", FUNCTION, "function_id"),
    ),
]

_SERVICES = [
    gauge_panel("Replicas up", "short", "up", SERVICE, "service"),
    rate_panel("Requests", "reqps", "fnplane_http_request_seconds_count", REQUEST, "service, status"),
    Panel("Response time", "s", percentiles("fnplane_http_request_seconds", REQUEST, "service")),
    rate_panel("Calls by endpoint", "reqps", "axum_http_requests_total", CLUSTER, "endpoint, status"),
    rate_panel("Cores", "short", "process_cpu_seconds_total", SERVICE, "service, instance"),
    gauge_panel("Memory", "bytes", "process_resident_memory_bytes", SERVICE, "service, instance"),
    gauge_panel("Open files and connections", "short", "process_open_fds", SERVICE, "service, instance"),
    Panel("Alerts", "short", {"{{alertname}}": total("ALERTS", f'{CLUSTER}, alertstate="firing"', "alertname")}),
]

_SLOTS = total("nvcf_worker_service_worker_thread_count_total", FUNCTION, "function_id")
_BUSY = rate("nvcf_worker_service_worker_thread_busy_seconds_total", FUNCTION, "function_id")
_CLUSTERS = [
    gauge_panel("Capacity, in instances", "short", "nvca_instance_type_capacity", CLUSTER, "cluster, instance_type"),
    gauge_panel("Free capacity", "short", "nvca_instance_type_allocatable", CLUSTER, "cluster, instance_type"),
    gauge_panel(
        "Capacity on unschedulable nodes",
        "short",
        "nvca_instance_type_unschedulable",
        CLUSTER,
        "cluster, instance_type",
    ),
    gauge_panel("Instances", "short", "nvca_scheduler_workload_count", CLUSTER, "cluster"),
    Panel(
        "GPU nodes",
        "short",
        {
            "all {{cluster}}": total("nvca_gpu_node_total_count", CLUSTER, "cluster"),
            "without an instance type {{cluster}}": total("nvca_gpu_node_unclassified_count", CLUSTER, "cluster"),
        },
    ),
    Panel(
        "Failures",
        "ops",
        {
            "crashes {{cluster}}": rate("nvca_container_crash_total", CLUSTER, "cluster"),
            "pulls {{cluster}}": rate("nvca_image_pull_issue_total", CLUSTER, "cluster"),
            "API server {{cluster}}": rate("nvca_k8s_api_failure_total", CLUSTER, "cluster"),
        },
    ),
    rate_panel("Heartbeats", "ops", "nvca_upstream_request_total", CLUSTER, "cluster, result"),
    rate_panel("Calls by instance", "reqps", "nvcf_worker_service_request_total", FUNCTION, "instance_id"),
    Panel("Slots in use", "percentunit", {"{{function_id}}": f"{_BUSY} / {_SLOTS}"}),
    Panel(
        "Time in a slot",
        "s",
        percentiles("nvcf_worker_service_inference_request_latency_seconds", FUNCTION, "function_id"),
    ),
]

DASHBOARDS = [
    Dashboard(
        "control-functions",
        "Functions",
        {"cluster": "fnplane_dispatcher_up", "function_id": "nvcf_function_info"},
        _FUNCTIONS,
    ),
    Dashboard(
        "control-services",
        "Control plane",
        {"cluster": 'up{job="fnplane-control"}', "service": 'up{job="fnplane-control"}'},
        _SERVICES,
    ),
    Dashboard(
        "compute-clusters",
        "Clusters",
        {"cluster": "nvca_scheduler_workload_count", "function_id": "nvcf_worker_service_request_total"},
        _CLUSTERS,
    ),
]
