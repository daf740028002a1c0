canary: {steps: [50], step_s: 3600}
