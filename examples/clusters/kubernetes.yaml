# kubectl apply -f kubernetes.yaml, with an image that holds memwarden and train.py.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: training
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 10Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  backoffLimit: 3
  podFailurePolicy:
    rules:
      # An eviction is no failure of the job's. The next pod resumes from the save.
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    spec:
      restartPolicy: Never
      # Longer than --save-deadline.
      terminationGracePeriodSeconds: 150
      containers:
        - name: train
          image: your-registry.example/training:latest
          workingDir: /data
          command: [memwarden, run, --rescue, --out, /data/run, --save-deadline, 2min, --, python, /app/train.py]
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            limits:
              memory: 1200Mi
          volumeMounts:
            - name: data
              mountPath: /data
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: training
