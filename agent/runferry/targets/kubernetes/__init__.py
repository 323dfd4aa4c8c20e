"""Jobs on Kubernetes.

    job ─▶ rendering ─▶ cluster.submit ─▶ API server ─▶ cluster.watches ─▶ status ─▶ observation
                                                              ├─▶ logs   (a stream for each container)
                                                              └─▶ files  (the source in, written files out)

`target` implements the daemon's interface, with one `follower` for each live attempt. `objects` and
`workloads` describe Kubernetes objects for all the others.
"""
