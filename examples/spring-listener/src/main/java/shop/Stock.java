package shop;

import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.spring.annotation.RocketMQMessageListener;
import org.apache.rocketmq.spring.core.RocketMQListener;
import org.apache.rocketmq.spring.core.RocketMQPushConsumerLifecycleListener;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.stereotype.Service;

/** A service that keeps its own RocketMQ listener. */
@SpringBootApplication
public class Stock {
    public static void main(String[] args) {
        SpringApplication.run(Stock.class, args);
    }

    public record Order(String order, String item, int count) {}

    @Service
    @RocketMQMessageListener(
            topic = "${TOPIC:orders}",
            consumerGroup = "${GROUP:inventory}",
            // How long a drain waits for handlers. Keep it below mqrun's `grace`.
            awaitTerminationMillisWhenShutdown = 15_000)
    static class Listener implements RocketMQListener<Order>, RocketMQPushConsumerLifecycleListener {
        private static final Logger LOG = LoggerFactory.getLogger(Listener.class);

        private final JdbcTemplate db;

        Listener(JdbcTemplate db) {
            this.db = db;
        }

        @Override
        public void prepareStart(DefaultMQPushConsumer consumer) {
            consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
            // On a busy host, a JVM that is still loading classes can overrun the default 3 s, and fail to start.
            consumer.setMqClientApiTimeout(15_000);
            // A drain handles all that was prefetched, so keep that small.
            consumer.setPullThresholdForQueue(64);
        }

        @Override
        public void onMessage(Order order) {
            // This client repeats messages in a deploy, so booking an order twice must be harmless.
            db.update("MERGE INTO bookings KEY (id) VALUES (?, ?, ?)", order.order(), order.item(), order.count());
            LOG.info("booked {}", order.order());
        }
    }
}
