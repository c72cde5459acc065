# A pod that claims the green lamp of lamp-driver.rs.
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: lamp.example.com
spec:
  selectors:
    - cel: {expression: device.driver == "lamp.example.com"}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: green-lamp
spec:
  devices:
    requests:
      - name: lamp
        exactly:
          deviceClassName: lamp.example.com
          selectors:
            - cel: {expression: 'device.attributes["lamp.example.com"].colour == "green"'}
---
apiVersion: v1
kind: Pod
metadata:
  name: lamp
spec:
  resourceClaims:
    - {name: lamp, resourceClaimName: green-lamp}
  containers:
    - name: main
      image: debian:stable-slim
      command: [sh, -c, "trap exit TERM; sleep 86400 & wait"]
      resources:
        claims: [{name: lamp}]
