"""Jobs on Kubernetes.

    job ─▶ rendering ─▶ cluster.submit ─▶ API server ─▶ cluster.watches ─▶ status ─▶ observation
                                                              ├─▶ logs   (a stream for each container)
                                                              └─▶ files  (the source in, written files out)

`target` implements the daemon's interface, with one `follower` for each live attempt. `attempt_tasks` keeps
a slow attempt from holding up the rest. `objects` and `workloads` describe Kubernetes objects for all the others.
"""
