package shop;

import org.apache.rocketmq.spring.annotation.RocketMQMessageListener;
import org.apache.rocketmq.spring.core.RocketMQListener;
import org.apache.rocketmq.spring.core.RocketMQTemplate;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.stereotype.Service;

/** An ordinary service: its listener writes through a pool, and sends a message. It runs with or without mqrun. */
@SpringBootApplication
public class Stock {
    public static void main(String[] args) {
        SpringApplication.run(Stock.class, args);
    }

    public record Order(String order, String item, int count) {}

    @Service
    @RocketMQMessageListener(topic = "${TOPIC:orders}", consumerGroup = "${GROUP:inventory}")
    static class Listener implements RocketMQListener<Order> {
        private static final Logger LOG = LoggerFactory.getLogger(Listener.class);

        private final JdbcTemplate db;
        private final RocketMQTemplate rocket;

        Listener(JdbcTemplate db, RocketMQTemplate rocket) {
            this.db = db;
            this.rocket = rocket;
        }

        @Override
        public void onMessage(Order order) {
            // A deploy repeats nothing, but a crash can, so booking an order twice is harmless.
            db.update("MERGE INTO bookings KEY (id) VALUES (?, ?, ?)", order.order(), order.item(), order.count());
            rocket.syncSend("bookings", order);
            LOG.info("booked {}", order.order());
        }
    }
}
