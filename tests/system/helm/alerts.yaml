# For `promtool test rules`. Each case has a series that is in trouble, and one that is not.
rule_files: [../../../helm/observability/rules/control.yaml, ../../../helm/observability/rules/compute.yaml]
tests:
  - name: a service or an agent with no replica that answers, or none at all
    interval: 1m
    input_series:
      - {series: 'up{job="fnplane-control", cluster="a", service="api", pod="1"}', values: 1 1 stale}
      - {series: 'up{job="fnplane-control", cluster="a", service="icms", pod="2"}', values: 0x20}
      - {series: 'up{job="fnplane-control", cluster="a", service="icms", pod="3"}', values: 1x20}
      - {series: 'up{job="fnplane-agent", cluster="a"}', values: 1 1 0x20}
      - {series: 'up{job="fnplane-agent", cluster="b", pod="4"}', values: 1 1 stale}
      - {series: 'up{job="fnplane-agent", cluster="b", pod="5"}', values: _ _ _ 1x20}
    alert_rule_test:
      - {eval_time: 5m, alertname: FnplaneServiceDown}
      - eval_time: 10m
        alertname: FnplaneServiceDown
        exp_alerts:
          - exp_labels: {severity: critical, cluster: a, service: api}
            exp_annotations: {summary: No replica of api answers.}
      - eval_time: 5m
        alertname: FnplaneAgentDown
        exp_alerts:
          - exp_labels: {severity: critical, cluster: a}
            exp_annotations: {summary: The agent of a does not answer. Its NVCFBackend says why.}

  - name: probes neither cause nor hide a service's errors
    interval: 1m
    input_series:
      - {series: 'fnplane_http_request_seconds_count{job="fnplane-control", service="api", operation="ready", status="200"}', values: 0+1000x20}
      - {series: 'fnplane_http_request_seconds_count{job="fnplane-control", service="api", operation="deploy", status="200"}', values: 0+9x20}
      - {series: 'fnplane_http_request_seconds_count{job="fnplane-control", service="api", operation="deploy", status="500"}', values: 0+1x20}
      - {series: 'fnplane_http_request_seconds_count{job="fnplane-control", service="ess", operation="ready", status="503"}', values: 0+6x20}
    alert_rule_test:
      - eval_time: 15m
        alertname: FnplaneServiceErrors
        exp_alerts:
          - exp_labels: {severity: warning, service: api}
            exp_annotations: {summary: api fails 10% of its requests.}
      - eval_time: 15m
        alertname: FnplaneServiceNotReady
        exp_alerts:
          - exp_labels: {severity: critical, service: ess}
            exp_annotations: {summary: "ess lacks its store, its bus or its vault. Its /ready says which."}

  - name: functions
    interval: 1m
    input_series:
      - {series: 'function_request{function_id="f"}', values: 0+10x40}
      - {series: 'app_invocation_error{function_id="f", http_status_code="502"}', values: 0+2x40}
      - {series: 'function_request{function_id="g"}', values: 0+10x40}
      - {series: 'app_invocation_error{function_id="g", http_status_code="429"}', values: 0+9x40}
      - {series: 'nvcf_function_queue_depth{function_id="f"}', values: 3x40}
      - {series: 'nvcf_function_queue_depth{function_id="g"}', values: 3x20 0 3x20}
      - {series: 'nvcf_function_status{function_version_id="v", status="ERROR", pod="1"}', values: 1x40}
      - {series: 'nvcf_function_status{function_version_id="v", status="ERROR", pod="2"}', values: 1x40}
      - {series: 'nvcf_function_status{function_version_id="w", status="ACTIVE"}', values: 1x40}
      - {series: 'nvcf_autoscaler_scaling_desired_instances{function_version_id="v", pod="1"}', values: 4x40}
      - {series: 'nvcf_autoscaler_scaling_desired_instances{function_version_id="v", pod="2"}', values: 4x40}
      - {series: 'nvcf_autoscaler_scaling_current_instances{function_version_id="v", pod="1"}', values: 1x40}
      - {series: 'nvcf_autoscaler_scaling_desired_instances{function_version_id="w"}', values: 4x40}
      - {series: 'nvcf_autoscaler_scaling_current_instances{function_version_id="w"}', values: 1x20 4x20}
      - {series: 'nvcf_autoscaler_autoscaling_status{cluster="a"}', values: 3x40}
      - {series: 'nvcf_autoscaler_autoscaling_status{cluster="b"}', values: 1x40}
    alert_rule_test:
      - eval_time: 15m
        alertname: FnplaneFunctionErrors
        exp_alerts:
          - exp_labels: {severity: warning, function_id: f}
            exp_annotations: {summary: Function f fails 20% of its calls.}
      - eval_time: 35m
        alertname: FnplaneCallsWaiting
        exp_alerts:
          - exp_labels: {severity: warning, function_id: f}
            exp_annotations: {summary: Function f has had a queue for 30 minutes.}
      - eval_time: 5m
        alertname: FnplaneDeploymentFailed
        exp_alerts:
          - exp_labels: {severity: warning, function_version_id: v}
            exp_annotations: {summary: Version v cannot start. Its events say why.}
      - eval_time: 35m
        alertname: FnplaneInstancesMissing
        exp_alerts:
          - exp_labels: {severity: warning, function_version_id: v}
            exp_annotations: {summary: Version v lacks 3 of the instances that it should have.}
      - eval_time: 15m
        alertname: FnplaneAutoscalerHasNoData
        exp_alerts:
          - exp_labels: {severity: warning, cluster: a}
            exp_annotations: {summary: "The autoscaler does not know the load, and holds every count."}

  - name: clusters
    interval: 1m
    input_series:
      - {series: 'nvca_upstream_request_total{cluster="a", result="success"}', values: 0 6 12x40}
      - {series: 'nvca_upstream_request_total{cluster="a", result="failure"}', values: 0+6x40}
      - {series: 'nvca_upstream_request_total{cluster="b", result="success"}', values: 0+6x40}
      - {series: 'nvca_k8s_api_failure_total{cluster="a"}', values: 0+5x40}
      - {series: 'nvca_k8s_api_success_total{cluster="a"}', values: 0+20x40}
      - {series: 'nvca_k8s_api_failure_total{cluster="b"}', values: 0+1x40}
      - {series: 'nvca_k8s_api_success_total{cluster="b"}', values: 0+20x40}
      - {series: 'nvca_image_pull_issue_total{cluster="a"}', values: 0+1x40}
      - {series: 'nvca_image_pull_issue_total{cluster="b"}', values: 50x10 51x30}
      - {series: 'nvca_container_crash_total{cluster="a"}', values: 0+1x40}
      - {series: 'nvca_container_crash_total{cluster="b"}', values: 50x10 0 1x30}
      - {series: 'nvca_gpu_node_unclassified_count{cluster="a"}', values: 2x40}
      - {series: 'nvca_gpu_node_unclassified_count{cluster="b"}', values: 2x10 0x30}
      - {series: 'nvca_instance_type_allocatable{cluster="a", instance_type="NCP.GPU.H100_1x"}', values: 0x40}
      - {series: 'nvca_instance_type_capacity{cluster="a", instance_type="NCP.GPU.H100_1x"}', values: 8x40}
      - {series: 'nvca_instance_type_allocatable{cluster="b", instance_type="NCP.GPU.H100_8x"}', values: 0x40}
      - {series: 'nvca_instance_type_capacity{cluster="b", instance_type="NCP.GPU.H100_8x"}', values: 1x40}
    alert_rule_test:
      - eval_time: 6m
        alertname: FnplaneClusterCutOff
        exp_alerts:
          - exp_labels: {severity: critical, cluster: a}
            exp_annotations: {summary: "No heartbeat of a reaches the plane, which moves its instances."}
      - eval_time: 15m
        alertname: FnplaneKubernetesErrors
        exp_alerts:
          - exp_labels: {severity: warning, cluster: a}
            exp_annotations: {summary: The API server of a fails many of the agent's requests.}
      - eval_time: 15m
        alertname: FnplaneImagePullsFailing
        exp_alerts:
          - exp_labels: {severity: warning, cluster: a}
            exp_annotations: {summary: Instances on a keep failing to pull their images.}
      - eval_time: 15m
        alertname: FnplaneInstancesCrashing
        exp_alerts:
          - exp_labels: {severity: warning, cluster: a}
            exp_annotations: {summary: Instances on a keep crashing.}
      - eval_time: 35m
        alertname: FnplaneGpuNodesUnused
        exp_alerts:
          - exp_labels: {severity: warning, cluster: a}
            exp_annotations: {summary: 2 GPU nodes of a offer nothing. Look at the GPU Operator.}
      - eval_time: 35m
        alertname: FnplaneClusterFull
        exp_alerts:
          - exp_labels: {severity: info, cluster: a, instance_type: NCP.GPU.H100_1x}
            exp_annotations: {summary: a has no room for another NCP.GPU.H100_1x.}
