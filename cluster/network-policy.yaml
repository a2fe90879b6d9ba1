# Whoever reaches Ray's own ports can run code. Only its namespace and the KubeRay operator may; others get port 8000.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: deo-ray
spec:
  podSelector:
    matchLabels: {app: deo-ray}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: kuberay-operator}
    - from:
        - namespaceSelector: {}
      ports:
        - {port: 8000, protocol: TCP}
