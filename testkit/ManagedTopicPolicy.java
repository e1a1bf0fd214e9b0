import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Imitates the rules of managed services. The prefix of a topic's name selects the rule. */
public class ManagedTopicPolicy implements CreateTopicPolicy {
    private static final long MIN_SEGMENT_BYTES = 50L << 20;

    @Override
    public void validate(RequestMetadata request) {
        String topic = request.topic();
        if (topic.startsWith("locked-")) {
            throw new PolicyViolationException("topics must be requested from the operator");
        }
        request.configs().forEach((name, value) -> {
            if (topic.startsWith("confluent-") && name.equals("segment.bytes")
                    && Long.parseLong(value) < MIN_SEGMENT_BYTES) {
                throw new PolicyViolationException("segment.bytes must be at least " + MIN_SEGMENT_BYTES);
            }
            if (topic.startsWith("serverless-") && name.startsWith("segment.")) {
                throw new PolicyViolationException(name + " cannot be set");
            }
        });
    }

    @Override
    public void configure(Map<String, ?> configs) {}

    @Override
    public void close() {}
}
