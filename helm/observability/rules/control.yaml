groups:
  - name: fnplane-control
    rules:
      - alert: FnplaneServiceDown
        # A deleted pod is not scraped at all, so the services that are up are compared with those seen earlier.
        expr: |
          count by (cluster, service) (count_over_time(up{job="fnplane-control"}[6h]))
          unless count by (cluster, service) (up{job="fnplane-control"} == 1)
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No replica of {{ $labels.service }} answers."}
      - alert: FnplaneServiceNotReady
        expr: |
          sum by (cluster, service) (rate(fnplane_http_request_seconds_count{job="fnplane-control", operation="ready", status="503"}[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.service }} lacks its store, its bus or its vault. Its /ready says which."}
      - alert: FnplaneServiceErrors
        expr: |
          sum by (cluster, service) (rate(fnplane_http_request_seconds_count{job="fnplane-control", operation!~"health|ready|metrics", status=~"5.."}[5m]))
          / sum by (cluster, service) (rate(fnplane_http_request_seconds_count{job="fnplane-control", operation!~"health|ready|metrics"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.service }} fails {{ $value | humanizePercentage }} of its requests."}
      - alert: FnplaneFunctionErrors
        expr: |
          sum by (cluster, function_id) (rate(app_invocation_error{http_status_code=~"5.."}[5m]))
          / sum by (cluster, function_id) (rate(function_request[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Function {{ $labels.function_id }} fails {{ $value | humanizePercentage }} of its calls."}
      - alert: FnplaneCallsWaiting
        expr: sum by (cluster, function_id) (nvcf_function_queue_depth) > 0
        for: 30m # A large model can take 20 minutes to load.
        labels: {severity: warning}
        annotations: {summary: "Function {{ $labels.function_id }} has had a queue for 30 minutes."}
      - alert: FnplaneDeploymentFailed
        expr: max by (cluster, function_id, function_version_id) (nvcf_function_status{status="ERROR"}) == 1
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "Version {{ $labels.function_version_id }} cannot start. Its events say why."}
      - alert: FnplaneInstancesMissing
        expr: |
          max by (cluster, function_id, function_version_id) (nvcf_autoscaler_scaling_desired_instances)
          - max by (cluster, function_id, function_version_id) (nvcf_autoscaler_scaling_current_instances) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Version {{ $labels.function_version_id }} lacks {{ $value }} of the instances that it should have."}
      - alert: FnplaneAutoscalerHasNoData
        expr: count by (cluster) (nvcf_autoscaler_autoscaling_status == 3)
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The autoscaler does not know the load, and holds every count."}
