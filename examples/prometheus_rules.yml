# Alert rules for `memwarden run --metrics`. List this file under `rule_files` in prometheus.yml.
groups:
  - name: memwarden
    rules:
      - alert: JobWillRunOutOfMemory
        expr: memwarden_time_left_seconds < 3600
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }}: {{ $labels.pool }} may run out in {{ $value | humanizeDuration }}"
      - alert: JobMemoryIsGrowing
        expr: memwarden_alert{kind="forecast"} == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }}: {{ $labels.pool }} is growing toward its limit"
      # Not devices: many frameworks fill those on purpose.
      - alert: JobNearMemoryLimit
        expr: memwarden_used_bytes{pool=~"host|shm"} / memwarden_limit_bytes > 0.9
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }}: {{ $labels.pool }} is at {{ $value | humanizePercentage }} of its limit"
      - alert: JobIsThrashing
        expr: memwarden_alert{kind="thrash"} == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }}: the job crawls at its memory limit"
      - alert: JobLostAProcess
        expr: increase(memwarden_oom_kills_total[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }}: the kernel killed one of the job's processes for lack of memory"
