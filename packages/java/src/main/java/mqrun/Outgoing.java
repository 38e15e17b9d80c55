package mqrun;

import com.fasterxml.jackson.databind.node.ObjectNode;
import java.nio.charset.StandardCharsets;
import java.time.Duration;

/** A follow-up message. */
public final class Outgoing {
    final ObjectNode fields = Message.JSON.createObjectNode();
    private final byte[] body;

    public Outgoing(String topic, String body) {
        this(topic, body.getBytes(StandardCharsets.UTF_8));
    }

    public Outgoing(String topic, byte[] body) {
        this.body = body.clone();
        fields.put("topic", topic).put("body_base64", this.body);
    }

    public String topic() {
        return fields.get("topic").asText();
    }

    public byte[] body() {
        return body.clone();
    }

    /** The consumer's, by default. */
    public Outgoing broker(String broker) {
        return with("broker", broker);
    }

    public Outgoing tag(String tag) {
        return with("tag", tag);
    }

    /** Adds a key. */
    public Outgoing key(String key) {
        fields.withArray("/keys").add(key);
        return this;
    }

    public Outgoing property(String name, String value) {
        fields.withObject("/properties").put(name, value);
        return this;
    }

    public Outgoing delay(Duration delay) {
        return with("delay", Result.text(delay));
    }

    /** On RabbitMQ. */
    public Outgoing exchange(String exchange) {
        return with("exchange", exchange);
    }

    /** On RabbitMQ. */
    public Outgoing routingKey(String key) {
        return with("routing_key", key);
    }

    private Outgoing with(String name, String value) {
        fields.put(name, value);
        return this;
    }

    @Override
    public String toString() {
        return fields.toString();
    }
}
