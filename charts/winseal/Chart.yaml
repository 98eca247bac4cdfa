apiVersion: v2
name: winseal
description: "A tamper-evident audit logger: syscalls sealed in the kernel, streamed over SSH"
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
keywords: [audit, ebpf, forensics, logging, security]
