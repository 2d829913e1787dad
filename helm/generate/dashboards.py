"""Defines the panels and the PromQL queries of the Grafana dashboards."""

from helm.generate.grafana import Dashboard, Panel

CLUSTER = 'cluster=~"$cluster"'
FUNCTION = f'{CLUSTER}, function_id=~"$function_id"'
SERVICE = f'{CLUSTER}, job="fnplane-control", service=~"$service"'
REQUEST = f'{SERVICE}, operation!~"health|ready|metrics"'


def rate(counter: str, only: str, by: str) -> str:
    """Return a query for a counter's rate, summed by `labels`."""
    return f"sum by ({by}) (rate({counter}{{{only}}}[$__rate_interval]))"


def total(gauge: str, only: str, by: str) -> str:
    """Return a query for a gauge, summed by `labels`."""
    return f"sum by ({by}) ({gauge}{{{only}}})"


def agreed(gauge: str, by: str, how: str = "sum") -> str:
    """Return a query that aggregates a gauge which every replica exports, counting each function version once."""
    return f"{how} by ({by}) (max by ({by}, function_version_id) ({gauge}{{{FUNCTION}}}))"


def percentiles(histogram: str, only: str, by: str) -> dict[str, str]:
    """Return the queries for a histogram's 50th and 95th percentiles, by their legends."""
    buckets = rate(f"{histogram}_bucket", only, f"le, {by}")
    return {f"p{share} {legend(by)}": f"histogram_quantile(0.{share}, {buckets})" for share in (50, 95)}


def legend(labels: str) -> str:
    """Return the Grafana legend template for a comma-separated list of labels."""
    return " ".join("{{" + label + "}}" for label in labels.split(", "))


def rates(title: str, unit: str, counter: str, only: str, by: str) -> Panel:
    return Panel(title, unit, {legend(by): rate(counter, only, by)})


def totals(title: str, unit: str, gauge: str, only: str, by: str) -> Panel:
    return Panel(title, unit, {legend(by): total(gauge, only, by)})


_FUNCTIONS = [
    rates("Calls", "reqps", "function_request", FUNCTION, "function_id"),
    rates("Failed calls", "reqps", "app_invocation_error", FUNCTION, "function_id, http_status_code"),
    Panel("Response time", "s", percentiles("function_request_latency", FUNCTION, "function_id")),
    totals("Queued calls", "short", "nvcf_function_queue_depth", FUNCTION, "function_id"),
    totals("Running calls", "short", "fnplane_function_running_calls", FUNCTION, "function_id"),
    rates("Calls by account", "reqps", "function_request", FUNCTION, "nca_id"),
    Panel(
        "Instances",
        "short",
        {
            "ready {{function_id}}": agreed("nvcf_function_instances_current", "function_id"),
            "wanted {{function_id}}": agreed("nvcf_autoscaler_scaling_desired_instances", "function_id"),
        },
    ),
    Panel(
        "Slots in use",
        "percent",
        {"{{function_id}}": agreed("nvcf_autoscaler_scaling_utilization", "function_id", "max")},
    ),
    Panel("Deployments", "short", {"{{status}}": agreed("nvcf_function_status", "status")}),
    rates("LLM requests", "reqps", "llm_api_gateway_http_requests_total", FUNCTION, "function_id, status"),
    rates("LLM tokens a second", "short", "llm_api_gateway_llm_tokens_total", FUNCTION, "function_id, token_type"),
    Panel(
        "Time to the first token",
        "s",
        percentiles("llm_api_gateway_stream_first_token_seconds", FUNCTION, "function_id"),
    ),
]

_SERVICES = [
    totals("Replicas up", "short", "up", SERVICE, "service"),
    rates("Requests", "reqps", "fnplane_http_request_seconds_count", REQUEST, "service, status"),
    Panel("Response time", "s", percentiles("fnplane_http_request_seconds", REQUEST, "service")),
    rates("Calls by endpoint", "reqps", "axum_http_requests_total", CLUSTER, "endpoint, status"),
    rates("Cores", "short", "process_cpu_seconds_total", SERVICE, "service, instance"),
    totals("Memory", "bytes", "process_resident_memory_bytes", SERVICE, "service, instance"),
    totals("Open files and connections", "short", "process_open_fds", SERVICE, "service, instance"),
    Panel("Alerts", "short", {"{{alertname}}": total("ALERTS", f'{CLUSTER}, alertstate="firing"', "alertname")}),
]

_SLOTS = total("nvcf_worker_service_worker_thread_count_total", FUNCTION, "function_id")
_BUSY = rate("nvcf_worker_service_worker_thread_busy_seconds_total", FUNCTION, "function_id")
_CLUSTERS = [
    totals("Capacity, in instances", "short", "nvca_instance_type_capacity", CLUSTER, "cluster, instance_type"),
    totals("Free capacity", "short", "nvca_instance_type_allocatable", CLUSTER, "cluster, instance_type"),
    totals(
        "Capacity on unschedulable nodes",
        "short",
        "nvca_instance_type_unschedulable",
        CLUSTER,
        "cluster, instance_type",
    ),
    totals("Instances", "short", "nvca_scheduler_workload_count", CLUSTER, "cluster"),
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
    rates("Heartbeats", "ops", "nvca_upstream_request_total", CLUSTER, "cluster, result"),
    rates("Calls by instance", "reqps", "nvcf_worker_service_request_total", FUNCTION, "instance_id"),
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
