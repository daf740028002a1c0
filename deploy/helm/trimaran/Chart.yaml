apiVersion: v2
name: trimaran
description: An inference server that serves Triton model repositories to Triton's clients
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
keywords: [inference, triton, kserve, ray]
