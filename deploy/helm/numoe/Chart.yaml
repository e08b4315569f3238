apiVersion: v2
name: numoe
description: Serves a mixture-of-experts language model on CPUs
type: application
version: 0.2.0
appVersion: 0.2.0
