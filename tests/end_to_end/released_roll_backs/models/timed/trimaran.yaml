canary: {steps: [50], step_s: 3600}
latency_target_ms: 100
