apiVersion: v2
name: nibble
description: A parameter server for QLoRA finetuning, and workers that come and go
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
