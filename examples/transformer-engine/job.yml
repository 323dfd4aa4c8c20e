# A template as it was written for sed. The pull secret made from `credentials` takes the place of SECRETS_NAME.
apiVersion: batch/v1
kind: Job
metadata:
  name: JOB_NAME
spec:
  template:
    spec:
      restartPolicy: Never
      imagePullSecrets:
        - name: SECRETS_NAME
      volumes:
        - {name: results, emptyDir: {}}
      containers:
        - name: tests
          image: IMAGE_URI
          resources:
            limits: {nvidia.com/gpu: N_GPU}
          volumeMounts:
            - {name: results, mountPath: /results}
          command:
            - sh
            - -c
            - |
              trap 'touch /results/.finished' EXIT
              SCRIPT
        - name: upload
          image: amazon/aws-cli
          volumeMounts:
            - {name: results, mountPath: /results}
          command:
            - sh
            - -ec
            - |
              trap exit TERM
              until rm /results/.finished 2>/dev/null; do sleep 1; done
              aws s3 cp --recursive /results "s3://$BUCKET/te/$RUNFERRY_JOB_ID/"
