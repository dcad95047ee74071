# Prometheus alert rules. docs/operations.md says what each means and what to do.
groups:
  - name: stagepipe
    rules:
      - alert: StagepipeDown
        expr: up{job="stagepipe"} == 0 or stagepipe_serving == 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} is not serving"}

      - alert: StagepipeCrashLoop
        expr: stagepipe_crash_loop == 1
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "A {{ $labels.stage }} replica keeps dying"}

      - alert: StagepipeStorageFailing
        expr: increase(stagepipe_retries_total{cause="storage"}[5m]) > 0
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.stage }} cannot write to the state folder"}

      - alert: StagepipeNoWorker
        expr: stagepipe_replicas_ready == 0 and stagepipe_queue_depth > 0
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "Jobs wait for {{ $labels.stage }}, which has no worker"}

      - alert: StagepipeJobsFailing
        expr: >
          sum without (outcome) (increase(stagepipe_jobs_total{outcome="failed"}[15m]))
          / sum without (outcome) (increase(stagepipe_jobs_total[15m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $value | humanizePercentage }} of jobs fail"}

      - alert: StagepipeWorkersRestarting
        expr: increase(stagepipe_worker_restarts_total[30m]) > 2
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.stage }} workers keep being replaced"}

      - alert: StagepipeOutOfMemory
        expr: increase(stagepipe_retries_total{cause="out_of_memory"}[30m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.stage }} ran out of memory"}

      - alert: StagepipeBacklog
        expr: stagepipe_backlog_seconds / clamp_min(stagepipe_replicas_ready, 1) > 900
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.stage }} has {{ $value | humanizeDuration }} of work for each replica"}

      - alert: StagepipeQueueFull
        expr: stagepipe_jobs_queued / stagepipe_jobs_queued_limit > 0.9 or increase(stagepipe_rejections_total[5m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The queue is full, or nearly"}
