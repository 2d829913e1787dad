# Each service, by its name in `fnplane serve`, with its section of the values and the namespace that NVCF uses for it.
# `uses` lists its backends, and `names` lists its Kubernetes Services.
apikeys: {section: apikeys, namespace: api-keys, names: [api-keys, admin-token-issuer-proxy], uses: [store, bus, vault]}
ess: {section: ess, namespace: ess, names: [ess-api], uses: [store, vault]}
icms: {section: icms, namespace: sis, names: [api], uses: [store, bus]}
api: {section: api, namespace: nvcf, names: [api], uses: [store, bus, blobs]}
tasks: {section: nvctApi, namespace: nvcf, names: [nvct-api], uses: [store, bus, blobs]}
invocation: {section: invocation, namespace: nvcf, names: [invocation], uses: [store, bus, blobs]}
reval: {section: reval, namespace: nvcf, names: [reval], uses: []}
autoscaler: {section: functionautoscaler, namespace: nvcf, names: [function-autoscaler], uses: [bus]}
gateway: {section: gateway, namespace: nvcf, names: [gateway], uses: []}
ui: {section: nvcfUi, namespace: nvcf-ui, names: [nvcf-ui], uses: [], port: 8300}
