apiVersion: v2
name: tierserve
description: An inference server for elastic language models
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0" # for the preStop sleep action
