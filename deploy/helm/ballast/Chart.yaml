apiVersion: v2
name: ballast
description: A training server, and an agent on each GPU node.
version: 0.1.0
appVersion: 0.1.0
