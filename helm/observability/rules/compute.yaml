groups:
  - name: fnplane-compute
    rules:
      - alert: FnplaneAgentDown
        expr: |
          count by (cluster) (count_over_time(up{job="fnplane-agent"}[6h]))
          unless count by (cluster) (up{job="fnplane-agent"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "The agent of {{ $labels.cluster }} does not answer. Its NVCFBackend says why."}
      - alert: FnplaneClusterCutOff
        expr: sum by (cluster) (rate(nvca_upstream_request_total{result="success"}[2m])) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No heartbeat of {{ $labels.cluster }} reaches the plane, which moves its instances."}
      - alert: FnplaneKubernetesErrors
        expr: |
          sum by (cluster) (rate(nvca_k8s_api_failure_total[5m]))
          > 0.1 * sum by (cluster) (rate(nvca_k8s_api_success_total[5m]))
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The API server of {{ $labels.cluster }} fails many of the agent's requests."}
      - alert: FnplaneImagePullsFailing
        expr: sum by (cluster) (increase(nvca_image_pull_issue_total[15m])) > 3
        labels: {severity: warning}
        annotations: {summary: "Instances on {{ $labels.cluster }} keep failing to pull their images."}
      - alert: FnplaneInstancesCrashing
        expr: sum by (cluster) (increase(nvca_container_crash_total[15m])) > 5
        labels: {severity: warning}
        annotations: {summary: "Instances on {{ $labels.cluster }} keep crashing."}
      - alert: FnplaneGpuNodesUnused
        expr: max by (cluster) (nvca_gpu_node_unclassified_count) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "{{ $value }} GPU nodes of {{ $labels.cluster }} offer nothing. Look at the GPU Operator."}
      - alert: FnplaneClusterFull
        expr: |
          max by (cluster, instance_type) (nvca_instance_type_allocatable{instance_type=~".*_1x"}) == 0
          and max by (cluster, instance_type) (nvca_instance_type_capacity) > 0
        for: 30m
        labels: {severity: info}
        annotations: {summary: "{{ $labels.cluster }} has no room for another {{ $labels.instance_type }}."}
