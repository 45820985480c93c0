apiVersion: v2
name: tierserve
description: An inference server for elastic language models
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0" # for the preStop sleep action
